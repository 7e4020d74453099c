"""Lattice with the real Claude Code, Codex and Gemini CLI, whose model is a script.

Run these under `offline`. The programs are the pinned copies in $LATTICE_TOOLS/node.
"""
