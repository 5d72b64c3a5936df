package main

import (
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestTheFrontIsHealthyUntilItStops(t *testing.T) {
	front := newFront(settings{maxQueue: 1})
	defer front.scheduler.close()
	server := httptest.NewServer(front.handler(true))
	_, port, _ := net.SplitHostPort(server.Listener.Addr().String())

	for _, host := range []string{"0.0.0.0", "[::]", "", "127.0.0.1", "http://localhost"} {
		if err := checkHealth(only("OLLAMA_HOST", host+":"+port), clientTimeout); err != nil {
			t.Errorf("%q: %v", host, err)
		}
	}

	server.Close()
	err := checkHealth(only("OLLAMA_HOST", server.URL), clientTimeout)
	if !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %v", err)
	}
}

func TestAServerThatAnswersWithAnErrorIsUnhealthy(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()

	err := checkHealth(only("OLLAMA_HOST", server.URL), clientTimeout)
	if err == nil || !strings.Contains(err.Error(), "404") {
		t.Errorf("got %v", err)
	}
}

func TestAServerThatNeverAnswersIsUnhealthy(t *testing.T) {
	server := httptest.NewUnstartedServer(nil)
	defer server.Close()

	address := server.Listener.Addr().String()
	err := checkHealth(only("OLLAMA_HOST", address), 50*time.Millisecond)
	if !os.IsTimeout(err) {
		t.Errorf("got %v", err)
	}
}
