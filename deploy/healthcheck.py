"""The container images' health check. It is in Python because slim images have no curl."""

import http.client
import os
import ssl
import sys

address = "127.0.0.1", int(os.environ["CONVSERVE_HTTP_PORT"])
if os.environ.get("CONVSERVE_TLS_CERT"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The server's certificate is not issued for 127.0.0.1.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    server = http.client.HTTPSConnection(*address, context=context)
else:
    server = http.client.HTTPConnection(*address)
try:
    server.request("GET", "/readyz")
    sys.exit(server.getresponse().status != 200)
except OSError as error:
    sys.exit(str(error))
