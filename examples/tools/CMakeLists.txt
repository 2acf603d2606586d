# Each folder is a tool, which NCCLPP_ONLY can select alone.
ncclpp_add_subfolders()
