"""The library calls. Each joins the rooms below into one job that a user asks for."""
