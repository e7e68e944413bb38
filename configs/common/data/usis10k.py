def use_usis10k(dataloader):
    """Switch a UIIS dataloader to USIS10K, which has the same classes in a different order."""
    dataloader.train.dataset.names = "usis10k_train"
    dataloader.test.dataset.names = "usis10k_val"
    dataloader.class_names = [
        "wrecks/ruins",
        "fish",
        "reefs",
        "aquatic plants",
        "human divers",
        "robots",
        "sea-floor",
    ]
