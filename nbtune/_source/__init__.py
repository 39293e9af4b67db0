"""What a function is made of: its bytecode, the values folded into it, and its checksum."""
