"""What a fit holds, and all that can be worked out from it."""
