class Taking:
    """The rule for a folder that takes every file whose path it considers."""

    def __init__(self, considers=lambda _: True):
        self.considers = considers

    def choose(self, folder, files):
        return list(files.values())
