"""One module a command, each exposing `command`. They import the library only when run."""
