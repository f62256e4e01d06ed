"""All that knows a stored layout: the state_dict, the file and the folder."""
