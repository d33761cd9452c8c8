"""Reading a data set: `loading.load_data` is the way in."""
