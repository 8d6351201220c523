"""The home folder: keys, the snapshot and the patches since."""
