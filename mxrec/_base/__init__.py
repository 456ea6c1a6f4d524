"""What every part needs, with no word of tables: argument checks, settings and the call stack."""
