"""What every part needs: checks on arguments, the settings of the process, and the call stack."""
