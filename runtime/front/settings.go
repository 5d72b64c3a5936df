package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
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
}

func readSettings(getenv func(string) string) (settings, error) {
	// Env files written by hand or on Windows leave quotes and carriage returns in values.
	value := func(name, fallback string) string {
		return cmp.Or(strings.Trim(getenv(name), "\"' \t\r\n"), fallback)
	}
	count := func(name, fallback string) (int, error) {
		n, err := strconv.Atoi(value(name, fallback))
		if err != nil || n < 1 {
			return 0, fmt.Errorf("%s must be a positive whole number, not %q", name, getenv(name))
		}
		return n, nil
	}
	s := settings{
		address: listenAddress(value("OLLAMA_HOST", "")),
		models:  value("OLLAMA_MODELS", filepath.Join(getenv("HOME"), ".ollama", "models")),
	}
	var err error
	if s.keepAlive, err = parseKeepAlive(value("OLLAMA_KEEP_ALIVE", "5m")); err != nil {
		return s, fmt.Errorf("OLLAMA_KEEP_ALIVE: %w", err)
	}
	if s.contextLength, err = count("OLLAMA_CONTEXT_LENGTH", "4096"); err != nil {
		return s, err
	}
	s.maxQueue, err = count("OLLAMA_MAX_QUEUE", "512")
	return s, err
}

// listenAddress reads OLLAMA_HOST as Ollama's clients do, so that one value serves both ends.
func listenAddress(value string) string {
	defaultPort := "11434"
	if scheme, rest, found := strings.Cut(value, "://"); found {
		value, defaultPort = rest, cmp.Or(map[string]string{"http": "80", "https": "443"}[scheme], defaultPort)
	}
	value, _, _ = strings.Cut(value, "/")
	if _, _, err := net.SplitHostPort(value); err == nil {
		return value
	}
	return net.JoinHostPort(cmp.Or(strings.Trim(value, "[]"), "127.0.0.1"), defaultPort)
}

func findRunner() (string, error) {
	self, err := os.Executable()
	if err == nil {
		self, err = filepath.EvalSymlinks(self)
	}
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
			return 0, fmt.Errorf("%q is neither a number of seconds nor a duration such as 10m", text)
		}
		seconds = duration.Seconds()
	}
	if seconds < 0 || seconds > time.Duration(forever).Seconds() {
		return forever, nil
	}
	return keepAlive(seconds * float64(time.Second)), nil
}

func (k *keepAlive) UnmarshalJSON(data []byte) (err error) {
	var text string
	if json.Unmarshal(data, &text) != nil {
		text = string(data)
	}
	if *k, err = parseKeepAlive(text); err != nil {
		return fmt.Errorf("keep_alive: %w", err)
	}
	return nil
}
