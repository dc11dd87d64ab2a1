"""Usage: python sign_in.py CLIENT_SECRET.json

Opens Google's consent page, and saves the token for the assistant.
"""

# pyright: reportMissingTypeStubs=false, reportUnknownMemberType=false

import sys
import webbrowser
from pathlib import Path
from typing import Any

from dotenv import load_dotenv

from agentpool.extras import install_advice

try:
    from google_auth_oauthlib.flow import InstalledAppFlow
    from google_services import SCOPES, token_file
except ImportError:
    sys.exit(f"This example {install_advice('assistant')}")


def main(client_secret: str) -> None:
    load_dotenv(Path(__file__).with_name(".env"))
    try:
        flow = InstalledAppFlow.from_client_secrets_file(client_secret, SCOPES)
    except (OSError, ValueError) as error:
        sys.exit(f"{client_secret} must be the JSON of an OAuth client for a desktop app: {error}")
    credentials: Any = flow.run_local_server(host="127.0.0.1", port=0, open_browser=_has_browser(), prompt="consent")
    path = token_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_text(credentials.to_json(), encoding="utf-8")
    print(f"Saved {path}")


def _has_browser() -> bool:
    """Without a browser, the consent page's URL is printed instead."""
    try:
        webbrowser.get()
    except webbrowser.Error:
        return False
    return True


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
