"""From PTX text to programs for the machine in `native/`."""
