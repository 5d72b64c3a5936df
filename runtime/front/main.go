// Command ollama is a thin front that serves the Ollama API. It finds models, renders prompts, and
// starts and stops llama-server, which does the inference. It is not upstream Ollama.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

// version is stamped by the linker. Nothing else in an image carries it.
var version = "0.0.0"

// shutdownGrace leaves time to stop the runner within the ten seconds that `docker stop` allows.
const shutdownGrace = 5 * time.Second

const readHeaderTimeout = 30 * time.Second

const usage = `Usage: ollama serve | list | ps | health | --version

Serves the Ollama API over llama-server. This is not upstream Ollama: use that
project's client, or any other, to run models.

  list    the models of the server at OLLAMA_HOST
  ps      those that it has loaded
  health  exits with 0 if it answers, and with 1 if not

Environment:
  OLLAMA_HOST               address to listen on (default 127.0.0.1:11434)
  OLLAMA_MODELS             an Ollama model store, or a folder of .gguf files
                            (default ~/.ollama/models)
  OLLAMA_KEEP_ALIVE         how long an idle model stays loaded (default 5m; negative: for ever)
  OLLAMA_CONTEXT_LENGTH     context size in tokens (default 4096)
  OLLAMA_NUM_PARALLEL       requests that a model answers at once (default 1)
  OLLAMA_MAX_LOADED_MODELS  models that are loaded at once (default 1)
  OLLAMA_MAX_QUEUE          requests in progress or waiting before more are refused (default 512)
  OLLAMA_ORIGINS            web pages that may call the server, besides local ones
`

func main() {
	switch command := strings.Join(os.Args[1:], " "); command {
	case "serve", "start":
		exitOnError(serve())
	case "health":
		exitOnError(checkHealth(os.Getenv, clientTimeout))
	case "list", "ls":
		exitOnError(storedModels.print(os.Stdout, os.Getenv))
	case "ps":
		exitOnError(loadedModels.print(os.Stdout, os.Getenv))
	case "--version", "-v":
		fmt.Println("ollama version is", version)
	case "", "help", "--help", "-h", "serve --help", "serve -h":
		fmt.Print(usage)
	default:
		fmt.Fprintf(os.Stderr, "error: unknown command %q\n\n%s", command, usage)
		os.Exit(2)
	}
}

func exitOnError(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func serve() error {
	stopping, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()

	settings, err := readSettings(os.Getenv)
	if err != nil {
		return err
	}
	for _, name := range variablesWithoutEffect(os.Environ()) {
		slog.Warn("this variable has no effect on this server", "name", name)
	}
	settings.runner, err = findRunner()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", settings.address)
	if err != nil {
		return fmt.Errorf("%w; set OLLAMA_HOST to another address", err)
	}
	front := newFront(settings)
	defer front.scheduler.close()

	onLoopback := listener.Addr().(*net.TCPAddr).IP.IsLoopback()
	server := &http.Server{Handler: front.handler(onLoopback), ReadHeaderTimeout: readHeaderTimeout}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	slog.Info("listening",
		"address", listener.Addr(), "version", version, "models", settings.models)

	select {
	case err := <-failed:
		return err
	case <-stopping.Done():
		return shutDown(server)
	}
}

// shutDown gives the answers in progress some time to finish, and then cuts them off.
func shutDown(server *http.Server) error {
	slog.Info("stopping")
	grace, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()

	err := server.Shutdown(grace)
	if errors.Is(err, context.DeadlineExceeded) {
		return server.Close()
	}
	return err
}
