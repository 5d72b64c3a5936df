package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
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

func readBody(r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(r.Body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, failure(http.StatusRequestEntityTooLarge,
			"the request is larger than %d MiB", maxBodyMiB)
	}
	return bytes.TrimPrefix(body, []byte(byteOrderMark)), err
}

func readJSON(r *http.Request, into any) error {
	body, err := readBody(r)
	if err != nil {
		return err
	}
	if err := decodeStrict(body, into); err != nil {
		return badRequest("invalid request: %v", err)
	}
	return nil
}

// decodeStrict decodes an object into a struct and refuses any field that the struct lacks, so that
// nothing a client asks for is dropped in silence. Empty values pass, since clients send many.
func decodeStrict(data []byte, into any) error {
	var fields object
	if err := json.Unmarshal(data, &fields); err != nil {
		return err
	}

	known := jsonNames(into)
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		// Like encoding/json, this ignores case.
		isKnown := slices.ContainsFunc(known, func(other string) bool {
			return strings.EqualFold(name, other)
		})
		if !isKnown && asksForSomething(name, fields[name]) {
			return fmt.Errorf("%q is not supported by this server; leave it out", name)
		}
	}
	return json.Unmarshal(data, into)
}

// jsonNames takes a pointer to a struct, and returns the names in its fields' tags.
func jsonNames(pointer any) []string {
	var names []string
	for _, field := range reflect.VisibleFields(reflect.TypeOf(pointer).Elem()) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		names = append(names, name)
	}
	return names
}

func asksForSomething(name string, value any) bool {
	switch value := value.(type) {
	case nil:
		return false
	case []any:
		return len(value) > 0
	case object:
		// As a schema, even an empty object asks for something: any JSON.
		return len(value) > 0 || name == "format"
	}
	return !reflect.ValueOf(value).IsZero()
}
