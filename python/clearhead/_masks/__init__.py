"""`Mask`: its constructors, the lists that it holds, and what they mean."""
