"""One module for each name that ``integrations=[...]`` takes, and what those modules share."""
