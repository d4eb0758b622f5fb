"""What runs at the user's site. Standard library only, Python 3.9+; `harbor` alone imports Harbor."""
