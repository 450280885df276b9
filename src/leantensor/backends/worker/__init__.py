"""The process in which a backend runs, so that a crash or a hang takes nothing else along."""
