version: v2
inputs:
  - directory: ../../protos
    paths: [../../protos/tercet/v1/inference.proto]
managed:
  enabled: true
  override:
    - file_option: go_package
      value: tercet.invalid/client/tercetv1
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=tercet.invalid/client
  - local: protoc-gen-go-grpc
    out: .
    opt: module=tercet.invalid/client
