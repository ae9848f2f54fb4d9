"""The REPL: its session state, its commands and its line editor."""
