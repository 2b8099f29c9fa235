"""URLs and headers shared by the OAuth flows and request authentication."""

from travis import __version__

COPILOT_HEADERS = {
    "editor-version": f"Travis234/{__version__}",
    "copilot-integration-id": "vscode-chat",
}
OPENAI_API_URL = "https://api.openai.com/v1"
