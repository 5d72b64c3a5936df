package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
)

type object = map[string]any

const (
	// maxBodyMiB matches the runtime's own limit.
	maxBodyMiB   = 16
	maxBodyBytes = maxBodyMiB << 20

	jsonContentType = "application/json; charset=utf-8"
	byteOrderMark   = "\uFEFF"
)

func writeJSON(w http.ResponseWriter, value any) error {
	w.Header().Set("Content-Type", jsonContentType)
	return json.NewEncoder(w).Encode(value)
}

// readJSON decodes the body into each of the targets. As in Ollama, unknown fields are ignored.
func readJSON(r *http.Request, targets ...any) error {
	body, err := io.ReadAll(r.Body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return failure(http.StatusRequestEntityTooLarge,
			"the request is larger than %d MiB", maxBodyMiB)
	}
	if err != nil {
		return err
	}

	body = bytes.TrimPrefix(body, []byte(byteOrderMark))
	for _, target := range targets {
		if err := json.Unmarshal(body, target); err != nil {
			return badRequest("invalid request: %v", err)
		}
	}
	return nil
}

// toJSON is for values that were decoded from JSON or built here, and so can always be encoded.
func toJSON(value any) string {
	encoded, _ := json.Marshal(value)
	return string(encoded)
}

func isAbsent(value json.RawMessage) bool {
	return len(value) == 0 || string(value) == "null"
}

// A stringList is written as an array of strings, or as one string.
type stringList []string

func (l *stringList) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		*l = make(stringList, 1)
		return json.Unmarshal(data, &(*l)[0])
	}
	return json.Unmarshal(data, (*[]string)(l))
}
