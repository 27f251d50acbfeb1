"""This machine: its cores, memory and addresses, and the files that one user's services share."""
