import tools

tools.note("ran", "script")
