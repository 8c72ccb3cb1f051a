"""Scripts that run in processes of their own, most of them under another program."""
