"""This package finds this machine's free memory and its cores."""
