"""Each module measures one subject, and prints its tables from `run(settings)`."""
