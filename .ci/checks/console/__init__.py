"""The console, in Debian's Chromium and Firefox, against real servers."""
