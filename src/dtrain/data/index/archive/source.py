from dtrain.data.index.image_files import image_files, unlabelled_files  # noqa: F401
