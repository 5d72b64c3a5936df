package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// clientTimeout is under the 30 seconds after which Docker gives up on a health check, so that the
// cause is printed.
const clientTimeout = 10 * time.Second

// checkHealth asks the server whether it answers. It loads no model. An image has no shell or curl
// with which to ask.
func checkHealth(env environment, timeout time.Duration) error {
	return askServer(env, "/api/version", timeout, &object{})
}

// askServer sends a GET to the server that listens at OLLAMA_HOST.
func askServer(env environment, path string, timeout time.Duration, reply any) error {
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
	url := "http://" + net.JoinHostPort(host, port) + path
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()

	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answered %s", url, response.Status)
	}
	return json.NewDecoder(response.Body).Decode(reply)
}

type listedModel struct {
	Name, Digest  string
	Size          int64
	SizeOnGPU     int64     `json:"size_vram"`
	ContextLength int       `json:"context_length"`
	ModifiedAt    time.Time `json:"modified_at"`
	ExpiresAt     time.Time `json:"expires_at"`
}

// A modelTable is what `ollama list` or `ollama ps` prints. Both start with a name, an ID and a size.
type modelTable struct {
	path    string
	headers string
	columns func(listedModel) string
}

var storedModels = modelTable{
	path:    "/api/tags",
	headers: "MODIFIED",
	columns: func(m listedModel) string { return roughly(time.Since(m.ModifiedAt)) + " ago" },
}

var loadedModels = modelTable{
	path:    "/api/ps",
	headers: "PROCESSOR\tCONTEXT\tUNTIL",
	columns: func(m listedModel) string {
		processor := "100% CPU"
		if m.SizeOnGPU > 0 {
			processor = "100% GPU"
		}
		until := "Forever"
		if left := time.Until(m.ExpiresAt); left < time.Duration(forever/2) {
			until = roughly(left) + " from now"
		}
		return fmt.Sprintf("%s\t%d\t%s", processor, m.ContextLength, until)
	},
}

func (t modelTable) print(out io.Writer, env environment) error {
	var reply struct{ Models []listedModel }
	if err := askServer(env, t.path, clientTimeout, &reply); err != nil {
		return err
	}

	const gap = 4
	table := tabwriter.NewWriter(out, 0, 0, gap, ' ', 0)
	fmt.Fprintf(table, "NAME\tID\tSIZE\t%s\n", t.headers)
	for _, m := range reply.Models {
		// A file's name may hold control characters, which must not reach the terminal.
		name := strings.Trim(strconv.Quote(m.Name), `"`)
		fmt.Fprintf(table, "%s\t%.12s\t%s\t%s\n", name, m.Digest, byteSize(m.Size), t.columns(m))
	}
	return table.Flush()
}

func byteSize(bytes int64) string {
	if bytes >= 1e9 {
		return fmt.Sprintf("%.1f GB", float64(bytes)/1e9)
	}
	return fmt.Sprintf("%.0f MB", float64(bytes)/1e6)
}

// roughly uses the largest unit of which there are at least two.
func roughly(span time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case span >= 2*day:
		return fmt.Sprintf("%d days", span/day)
	case span >= 2*time.Hour:
		return fmt.Sprintf("%d hours", span/time.Hour)
	case span >= 2*time.Minute:
		return fmt.Sprintf("%d minutes", span/time.Minute)
	}
	return fmt.Sprintf("%d seconds", max(span, 0)/time.Second)
}
