__version__: str
git_version: str
