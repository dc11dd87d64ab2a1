# The API of an imagined backend. Put your own document in its place.
openapi: 3.1.0
info: {title: Backend, version: "1"}
paths:
  /services/{service}/health:
    parameters: [$ref: "#/components/parameters/Service"]
    get:
      operationId: get_health
      summary: Whether a service, and each thing that it depends on, is up.
      responses:
        "200":
          description: Its health.
          content:
            application/json:
              schema:
                type: object
                required: [up]
                properties:
                  up: {type: boolean}
                  dependencies: {type: object, additionalProperties: {type: boolean}}
  /services/{service}/deployments:
    parameters: [$ref: "#/components/parameters/Service"]
    get:
      operationId: list_deployments
      summary: A service's deployments, newest first.
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 20}}
      responses:
        "200":
          description: The deployments.
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  properties:
                    version: {type: string}
                    deployed_at: {type: string, format: date-time}
  /services/{service}/restarts:
    parameters: [$ref: "#/components/parameters/Service"]
    post:
      operationId: restart_service
      summary: Restart a service. Only when the user asks for it.
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [reason], properties: {reason: {type: string, minLength: 1}}}
      responses:
        "202": {description: The restart has begun.}
components:
  parameters:
    Service: {name: service, in: path, required: true, schema: {type: string, pattern: "^[a-z][a-z0-9-]*$"}}
