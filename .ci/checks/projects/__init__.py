"""Real projects and their real tools, driven by what their authors would type.

Each project is fetched from its package registry. The agent is a script that answers as Claude
Code does; nothing else is staged.
"""
