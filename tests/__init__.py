"""The tests mirror the packages. Each folder is a package, so that none shadows a module of the same name."""
