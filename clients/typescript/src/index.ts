import { type Client, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport, type GrpcTransportOptions } from "@connectrpc/connect-node";

import { type BadRequest_FieldViolation, BadRequestSchema } from "./generated/google/rpc/error_details_pb.js";
import { InferenceService } from "./generated/tercet/v1/inference_pb.js";

export { Code, ConnectError } from "@connectrpc/connect";
export * from "./generated/tercet/v1/inference_pb.js";

export type InferenceClient = Client<typeof InferenceService>;
export type FieldViolation = BadRequest_FieldViolation;

/** A client for the cell at `host:port`. It dials at its first call. For TLS, give an https `baseUrl`. */
export function connect(address: string, options: Partial<GrpcTransportOptions> = {}): InferenceClient {
  return createClient(InferenceService, createGrpcTransport({ baseUrl: `http://${address}`, ...options }));
}

/** The fields that a refused request got wrong. Empty for any other error. */
export function fieldViolations(error: unknown): FieldViolation[] {
  return ConnectError.from(error)
    .findDetails(BadRequestSchema)
    .flatMap((detail) => detail.fieldViolations);
}
