"""Usage: python sign_in.py CLIENT_SECRET.json

Opens Google's consent page, and saves the token for the assistant.
"""

# pyright: reportMissingTypeStubs=false, reportUnknownMemberType=false

import sys
from pathlib import Path
from typing import Any

from dotenv import load_dotenv
from google_auth_oauthlib.flow import InstalledAppFlow
from google_services import SCOPES, token_file


def main(client_secret: str) -> None:
    load_dotenv(Path(__file__).with_name(".env"))
    flow = InstalledAppFlow.from_client_secrets_file(client_secret, SCOPES)
    credentials: Any = flow.run_local_server(host="127.0.0.1", port=0, prompt="consent")
    path = token_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_text(credentials.to_json(), encoding="utf-8")
    print(f"Saved {path}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
