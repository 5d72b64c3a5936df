package main

import (
	"fmt"
	"net"
	"net/http"
	"time"
)

// healthTimeout is under the 30 seconds after which Docker gives up, so that the cause is printed.
const healthTimeout = 10 * time.Second

// checkHealth asks the server that listens at OLLAMA_HOST whether it answers. It loads no model.
// An image has no shell or curl with which to ask.
func checkHealth(env environment, timeout time.Duration) error {
	host, port, err := net.SplitHostPort(listenAddress(env.text("OLLAMA_HOST", "")))
	if err != nil {
		return fmt.Errorf("OLLAMA_HOST: %w", err)
	}
	listensEverywhere := host == "" || net.ParseIP(host).IsUnspecified()
	if listensEverywhere {
		host = "127.0.0.1" // Go's listener on [::] takes IPv4 too.
	}

	// Unlike the default transport, this one ignores HTTP_PROXY.
	client := http.Client{Transport: &http.Transport{}, Timeout: timeout}
	url := "http://" + net.JoinHostPort(host, port) + "/api/version"
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()

	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answered %s", url, response.Status)
	}
	return nil
}
