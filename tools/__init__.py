"""What builds, packs and checks mxrec. None of it is installed."""
