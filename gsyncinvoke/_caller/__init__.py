"""The calling end of a call. It runs in web workers and scripts."""
