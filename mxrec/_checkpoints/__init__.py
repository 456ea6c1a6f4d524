"""`save_checkpoint` and `restore_checkpoint`. The format is described in docs/saving.md."""
