"""R's calls, translated to ``Model``."""
