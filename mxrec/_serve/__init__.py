"""`mxrec serve`. Only `server.py` and the two protocols need the extra `serve`."""
