import { type Client, Code, ConnectError, createClient } from "@connectrpc/connect";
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

/**
 * Whether a call is worth resuming: the cell is unavailable, or the connection was lost. Connect reports
 * a loss under codes that also mean the caller's own cancellation, or a request that must not be sent again.
 */
export function canResume(error: unknown): boolean {
  const { code, cause, rawMessage } = ConnectError.from(error);
  const wasReset = code === Code.Aborted && cause !== undefined; // The cell's own statuses have no cause.
  return code === Code.Unavailable || wasReset || rawMessage.startsWith("http/2 stream closed");
}

/** The fields that a refused request got wrong. Empty for any other error. */
export function fieldViolations(error: unknown): FieldViolation[] {
  return ConnectError.from(error)
    .findDetails(BadRequestSchema)
    .flatMap((detail) => detail.fieldViolations);
}
