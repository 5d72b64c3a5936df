package main

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// allowedOrigins adds those of OLLAMA_ORIGINS to Ollama's defaults.
func allowedOrigins(variable string) []string {
	origins := []string{"app://*", "file://*", "tauri://*", "vscode-webview://*", "vscode-file://*"}
	for _, host := range []string{"localhost", "127.0.0.1", "0.0.0.0"} {
		for _, scheme := range []string{"http://", "https://"} {
			origins = append(origins, scheme+host, scheme+host+":*")
		}
	}
	for origin := range strings.SplitSeq(strings.ToLower(variable), ",") {
		origins = append(origins, strings.TrimSpace(origin))
	}
	return origins
}

// matchesOrigin takes a pattern in which one * stands for any text.
func matchesOrigin(pattern, origin string) bool {
	before, after, hasWildcard := strings.Cut(pattern, "*")
	if !hasWildcard {
		return pattern == origin
	}
	rest, starts := strings.CutPrefix(origin, before)
	return starts && strings.HasSuffix(rest, after)
}

// requireAllowedOrigin answers browsers, which name the page that a request comes from. An origin
// that equals the Host header gets no favour, since a page can point its own domain at this server.
func requireAllowedOrigin(allowed []string, next http.Handler) endpoint {
	return func(w http.ResponseWriter, r *http.Request) error {
		w.Header().Set("Vary", "Origin")
		origin := r.Header.Get("Origin")
		if origin == "" {
			next.ServeHTTP(w, r)
			return nil
		}
		matches := func(pattern string) bool { return matchesOrigin(pattern, strings.ToLower(origin)) }
		if !slices.ContainsFunc(allowed, matches) {
			return failure(http.StatusForbidden,
				"origin %q is not allowed; add it to OLLAMA_ORIGINS", origin)
		}

		w.Header().Set("Access-Control-Allow-Origin", origin)
		if r.Method == http.MethodOptions {
			answerPreflight(w, r)
		} else {
			next.ServeHTTP(w, r)
		}
		return nil
	}
}

func answerPreflight(w http.ResponseWriter, r *http.Request) {
	const twelveHours = "43200"
	header := w.Header()
	header.Set("Access-Control-Allow-Methods", "GET,POST,HEAD,OPTIONS")
	header.Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
	header.Set("Access-Control-Max-Age", twelveHours)
	w.WriteHeader(http.StatusNoContent)
}

// requireLocalName keeps out web pages that reach a loopback server by pointing their own domain
// at it, which is known as DNS rebinding.
func requireLocalName(next http.Handler) endpoint {
	return func(w http.ResponseWriter, r *http.Request) error {
		if !isLocalName(r.Host) {
			return failure(http.StatusForbidden,
				"host %q is not local; set OLLAMA_HOST to serve a network", r.Host)
		}
		next.ServeHTTP(w, r)
		return nil
	}
}

// isLocalName accepts what cannot be a public domain: an IP address, a name without a dot, or a
// name under a reserved top-level domain.
func isLocalName(hostPort string) bool {
	address := url.URL{Host: hostPort}
	host := strings.ToLower(address.Hostname())
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	lastDot := strings.LastIndexByte(host, '.')
	if lastDot < 0 {
		return true
	}
	switch host[lastDot+1:] {
	case "localhost", "local", "internal":
		return true
	}
	return false
}
