"""The images' health check. Slim images have no curl."""

import http.client
import os
import ssl
import sys

address = "127.0.0.1", int(os.environ["CONVSERVE_HTTP_PORT"])
if os.environ.get("CONVSERVE_TLS_CERT"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # It is not for loopback.
    server = http.client.HTTPSConnection(*address, context=context)
else:
    server = http.client.HTTPConnection(*address)
try:
    server.request("GET", "/readyz")
    sys.exit(server.getresponse().status != 200)
except OSError as error:
    sys.exit(str(error))
