"""What the manual's tests and its site both need: the public calls, and each page's examples."""
