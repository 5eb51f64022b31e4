"""Stand-ins for other libraries, for programs that were written against them."""
