"""How a Keras optimizer's step reaches the tables, on one rank or many."""
