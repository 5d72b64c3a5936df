package main

import (
	"slices"
	"strings"
	"testing"
	"time"
)

// only is an environment with one variable.
func only(variable, value string) environment {
	variables := map[string]string{variable: value}
	return func(name string) string { return variables[name] }
}

func TestTheHostIsReadAsClientsReadIt(t *testing.T) {
	addresses := map[string]string{
		"":                  "127.0.0.1:11434",
		"0.0.0.0":           "0.0.0.0:11434",
		":8":                ":8",
		"[::1]":             "[::1]:11434",
		"::":                "[::]:11434",
		"http://localhost/": "localhost:80",
		"\"localhost:9\"\r": "localhost:9",
	}
	for value, want := range addresses {
		got, err := readSettings(only("OLLAMA_HOST", value))
		if err != nil || got.address != want {
			t.Errorf("%q: got %+v, %v", value, got, err)
		}
	}
}

func TestAModelStaysFiveMinutesByDefault(t *testing.T) {
	got, err := readSettings(only("OLLAMA_KEEP_ALIVE", ""))
	if err != nil || got.keepAlive != keepAlive(5*time.Minute) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestABadValueIsRefusedByName(t *testing.T) {
	names := []string{
		"OLLAMA_KEEP_ALIVE", "OLLAMA_CONTEXT_LENGTH", "OLLAMA_MAX_QUEUE",
		"OLLAMA_NUM_PARALLEL", "OLLAMA_MAX_LOADED_MODELS",
	}
	for _, name := range names {
		_, err := readSettings(only(name, "NaN"))
		if err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestVariablesWithoutEffectAreNamed(t *testing.T) {
	environ := []string{"HOME=/", "OLLAMA_NUM_PARALLEL=4", "OLLAMA_DEBUG=", "OLLAMA_KV_CACHE_TYPE=q8_0"}
	if got := variablesWithoutEffect(environ); !slices.Equal(got, []string{"OLLAMA_KV_CACHE_TYPE"}) {
		t.Errorf("got %v", got)
	}
}
