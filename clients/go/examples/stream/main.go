// Stream shows a streamed chat that resumes if it breaks, a cancelled call and a refused request.
//
//	go run ./examples/stream -address 127.0.0.1:50051
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"tercet.invalid/client/tercetv1"
)

func main() {
	address := flag.String("address", "127.0.0.1:50051", "the cell's gRPC address")
	flag.Parse()

	connection, err := grpc.NewClient(*address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	client := tercetv1.NewInferenceServiceClient(connection)

	if err := streamAnswer(client); err != nil {
		log.Fatal(err)
	}
	if err := cancelStory(client); err != nil {
		log.Fatal(err)
	}
	if err := showRefusal(client); err != nil {
		log.Fatal(err)
	}
}

func chat(content string) []*tercetv1.Prompt {
	messages := []*tercetv1.Message{{Role: "user", Content: content}}
	return []*tercetv1.Prompt{{Kind: &tercetv1.Prompt_Chat{Chat: &tercetv1.Chat{Messages: messages}}}}
}

func streamAnswer(client tercetv1.InferenceServiceClient) error {
	request := &tercetv1.GenerateRequest{
		Prompts:     chat("What is the capital of France?"),
		Temperature: proto.Float64(0),
		MaxTokens:   proto.Int32(16),
	}
	err := streamRest(client, request)
	for retries := 120; retries > 0 && status.Code(err) == codes.Unavailable; retries-- {
		time.Sleep(500 * time.Millisecond)
		err = streamRest(client, request)
	}
	return err
}

// streamRest notes what arrives in the request, which then asks for only the rest.
func streamRest(client tercetv1.InferenceServiceClient, request *tercetv1.GenerateRequest) error {
	stream, err := client.StreamGenerate(context.Background(), &tercetv1.StreamGenerateRequest{Request: request})
	if err != nil {
		return err
	}
	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			fmt.Println()
			return nil
		}
		if err != nil {
			return err
		}
		if request.Seed == nil {
			request.Seed = proto.Int64(response.GetSeed())
			request.WeightVersion = response.GetWeightVersion()
		}
		for _, choice := range response.GetChoices() {
			request.ResumeTokenIds = append(request.ResumeTokenIds, choice.GetTokenIds()...)
			fmt.Print(choice.GetText())
		}
	}
}

// cancelStory cancels the call's context at the first message, which stops the work on the server.
func cancelStory(client tercetv1.InferenceServiceClient) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	request := &tercetv1.GenerateRequest{Prompts: chat("Tell me a long story."), IgnoreEos: true}
	stream, err := client.StreamGenerate(ctx, &tercetv1.StreamGenerateRequest{Request: request})
	for err == nil {
		_, err = stream.Recv()
		cancel()
	}
	if status.Code(err) != codes.Canceled {
		return err
	}
	fmt.Println("cancelled")
	return nil
}

func showRefusal(client tercetv1.InferenceServiceClient) error {
	request := &tercetv1.GenerateRequest{Prompts: chat("Hello"), TopP: proto.Float64(2)}
	_, err := client.Generate(context.Background(), request)
	if status.Code(err) != codes.InvalidArgument {
		return err
	}
	for _, detail := range status.Convert(err).Details() {
		if badRequest, ok := detail.(*errdetails.BadRequest); ok {
			for _, violation := range badRequest.GetFieldViolations() {
				fmt.Printf("refused %s: %s\n", violation.GetField(), violation.GetDescription())
			}
		}
	}
	return nil
}
