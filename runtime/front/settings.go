package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

type settings struct {
	address       string
	models        string
	runner        string
	keepAlive     keepAlive
	contextLength int
	maxQueue      int
	maxLoaded     int
	parallel      int
	origins       []string
}

// variablesInUse are those of Ollama's that have an effect here.
var variablesInUse = []string{
	"OLLAMA_HOST", "OLLAMA_MODELS", "OLLAMA_KEEP_ALIVE", "OLLAMA_CONTEXT_LENGTH", "OLLAMA_MAX_QUEUE",
	"OLLAMA_MAX_LOADED_MODELS", "OLLAMA_NUM_PARALLEL", "OLLAMA_ORIGINS",
}

// variablesWithoutEffect takes what os.Environ returns. It leaves out values, which may be secret.
func variablesWithoutEffect(environ []string) []string {
	var names []string
	for _, assignment := range environ {
		name, value, _ := strings.Cut(assignment, "=")
		if strings.HasPrefix(name, "OLLAMA_") && value != "" && !slices.Contains(variablesInUse, name) {
			names = append(names, name)
		}
	}
	return names
}

// An environment looks up variables, as os.Getenv does.
type environment func(name string) string

func (env environment) text(name, fallback string) string {
	// Env files written by hand or on Windows leave quotes and carriage returns in values.
	value := strings.Trim(env(name), "\"' \t\r\n")
	return cmp.Or(value, fallback)
}

// count reads 0 as Ollama does: it asks for the default.
func (env environment) count(name string, fallback int) (int, error) {
	count, err := strconv.Atoi(env.text(name, "0"))
	if err != nil || count < 0 {
		return 0, fmt.Errorf("%s must be a positive whole number, not %q", name, env(name))
	}
	return cmp.Or(count, fallback), nil
}

func readSettings(env environment) (settings, error) {
	keep, err := parseKeepAlive(env.text("OLLAMA_KEEP_ALIVE", "5m"))
	if err != nil {
		return settings{}, fmt.Errorf("OLLAMA_KEEP_ALIVE: %w", err)
	}
	count := func(name string, fallback int) int {
		value, problem := env.count(name, fallback)
		err = errors.Join(err, problem)
		return value
	}

	defaultModels := filepath.Join(env("HOME"), ".ollama", "models")
	s := settings{
		address:       listenAddress(env.text("OLLAMA_HOST", "")),
		models:        env.text("OLLAMA_MODELS", defaultModels),
		keepAlive:     keep,
		contextLength: count("OLLAMA_CONTEXT_LENGTH", 4096),
		maxQueue:      count("OLLAMA_MAX_QUEUE", 512),
		maxLoaded:     count("OLLAMA_MAX_LOADED_MODELS", 1),
		parallel:      count("OLLAMA_NUM_PARALLEL", 1),
		origins:       allowedOrigins(env.text("OLLAMA_ORIGINS", "")),
	}
	return s, err
}

// listenAddress reads OLLAMA_HOST as Ollama's clients do, so that one value serves both ends.
func listenAddress(value string) string {
	scheme, address, hasScheme := strings.Cut(value, "://")
	if !hasScheme {
		scheme = ""
		address = value
	}
	address, _, _ = strings.Cut(address, "/") // A path is ignored.

	if _, _, err := net.SplitHostPort(address); err == nil {
		return address // It has a port.
	}
	host := cmp.Or(strings.Trim(address, "[]"), "127.0.0.1")
	return net.JoinHostPort(host, defaultPort(scheme))
}

func defaultPort(scheme string) string {
	switch scheme {
	case "http":
		return "80"
	case "https":
		return "443"
	}
	return "11434"
}

// findRunner returns the llama-server that is installed with this program.
func findRunner() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	self, err = filepath.EvalSymlinks(self)
	if err != nil {
		return "", err
	}
	path := filepath.Join(filepath.Dir(self), "..", "lib", "ollama", "llama-server")
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("the runtime is missing: %w; install bin/ and lib/ side by side", err)
	}
	return path, nil
}

// keepAlive is how long a model stays loaded after its last request.
type keepAlive time.Duration

// forever is a century: far enough, and still a date that every client can parse.
const forever = keepAlive(100 * 365 * 24 * time.Hour)

// parseKeepAlive reads a number of seconds or a Go duration. A negative one never expires.
func parseKeepAlive(text string) (keepAlive, error) {
	seconds, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(seconds) {
		duration, err := time.ParseDuration(text)
		if err != nil {
			return 0, fmt.Errorf(
				"%q is neither a number of seconds nor a duration such as 10m", text)
		}
		seconds = duration.Seconds()
	}
	if seconds < 0 || seconds > time.Duration(forever).Seconds() {
		return forever, nil
	}
	return keepAlive(seconds * float64(time.Second)), nil
}

func (k *keepAlive) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) != nil {
		text = string(data) // It is not a string, so it should be a number.
	}
	parsed, err := parseKeepAlive(text)
	if err != nil {
		return fmt.Errorf("keep_alive: %w", err)
	}
	*k = parsed
	return nil
}
